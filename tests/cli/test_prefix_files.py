"""Files of tokens, as `explain` and `pins add` read them."""

import pytest

from kvcluster._cli.prefix_files import read_integers


@pytest.mark.parametrize(
    "data",
    [
        b"[101, 2023, -5]",
        b"101,2023,-5,\r\n",
        "token_id\r\n101\r\n\r\n2023 # a word\r\n-5".encode("utf-16"),
        b"\xef\xbb\xbf0x65; 2023\t'-5'",
        b'{"count": 3, "tokens": [101, 2023, -5]}',
        b'{"input_ids": [[101, 2023, -5]]}',
        b",token_id\n0,101\n1,2023\n2,-5",
        b"\ttoken_id\n0\t101\n1\t2023\n2\t-5",
        b'Position;Token ID;Text\n0;101;"a;b"\n1;2023;\n2;-5;c',
        b"ids,,\n101.0,,\n2023.0,,\n-5.0,,",
        b"text,token_id\n#,101\n# x,2023\n##,-5",
        b"token_id,text\n101,#\n2023,a # b\n-5,\x0c",
        b'token,token_id\n"\n",101\n"\r\n\r\n",2023\n"""",-5\n',
        b"token\ttoken_id\n7\t101\n \t2023\n,\t-5",
        "Prompt 7, as sent\n\nsep=;\nText (UTF-8);Token-ID\n\u2028;101\n;;\n# a note\né;2023\n';-5".encode(),
        b"id,token\n101,7\n2023,token\n-5,#",
        b"id,token\n0,101\n1,2023 # a word\n2,-5",
        b"Tokens,,\n,,\ntext,token_id,count\ntoken,101,1\nb,2023,1\nc,-5,1",
        b"# token_id,count\n101,1\n2023,1\n-5,1",
        b"# input_ids, as sent\n101, 2023\n-5",
        b"# input_ids, truncated\n101,2023,-5",
        b"# token_id,times seen\n101,1\n2023,1\n-5,1",
        b"token_id,text\n# first, the prompt\n101,a\n2023,b\n# then, at last, the answer\n-5,c",
        b'token_id,text\n101,"Hello, 2 people\nare here"\n2023,"1,\n"\n-5,c',
        b"#\ttoken_id\n1\t101\n2\t2023\n3\t-5",
        b"Export of 2030-01-31\n\nToken ID\n101\n2023\n-5",
        b"#,token_id\n1,101\n2,2023\n3,-5",
        b"tokens\n[101, 2023, -5]",
        b"tensor([[ 101, 2023,\n   -5]])",
    ],
)
def test_tokens_are_read_as_people_save_them(tmp_path, data):
    (tmp_path / "file").write_bytes(data)
    assert read_integers(str(tmp_path / "file"), "tokens") == [101, 2023, -5]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "no tokens"),
        ("1\n2.000", "line 2 has '2.000'"),
        ("9007199254740993.0", "not an integer"),
        ("0,1011\n1,2023", "number the rows"),
        (",0\n0,1011\n1,2023", "number the rows"),
        ("1\t1011\n2\t2023", "number the rows"),
        ("position,token\n0,5\n1,", "line 3 has ''"),
        ("position,token\n0,2,023", "line 2 has 3 cells"),
        ("101\n2,023", "one number or several"),
        ("1\n#N/A\n3", "line 2 has '#N/A'"),
        ("1,,3", "lacks a number"),
        ("[1 2 ... 9]", "'...'"),
        ("[[1, 2], [3, 4]]", "not an integer"),
        ("token_id,input_id\n1,2", "keep one"),
        ("id,token\n0,a\n1,b", "line 2 has 'a'"),
        ('token_id,text\n1,"\n2,a\n3,b', "line 4 breaks the table"),
        ('token_id,text\n1,"\n2,a\n3,"\n4,b', "line 4 ends a quoted cell"),
        ('text,token_id\n",,1\n",2\nb,3', "line 3 ends a quoted cell"),
        ("text,token_id\n#,\na,2", "line 2 has ''"),
        ("text,token_id\n,,11", "line 2 has 3 cells"),
        ("position,value\n0,5", "a column named one of token"),
        ('{"keys": [1]}', "exactly one of the fields tokens"),
    ],
)
def test_what_could_be_misread_is_refused(tmp_path, text, cause):
    (tmp_path / "file").write_text(text)
    with pytest.raises(ValueError, match=cause):
        read_integers(str(tmp_path / "file"), "tokens")
