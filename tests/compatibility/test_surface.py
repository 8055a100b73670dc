import pytest

from tests.compatibility.surface import RECORD, TRANSFORMERS, python_surface, surface


@pytest.fixture(scope="module", params=["core", pytest.param("transformers", marks=pytest.mark.model)])
def lines(request):
    recorded = set(RECORD.read_text().splitlines())
    of_transformers = {line for line in recorded if line.startswith(f"python {TRANSFORMERS}.")}
    if request.param == "core":
        return recorded - of_transformers, set(surface())
    pytest.importorskip("transformers", reason="needs the transformers extra")
    return of_transformers, set(python_surface([TRANSFORMERS]))


def test_nothing_public_has_gone_or_changed(lines):
    recorded, current = lines
    assert sorted(recorded - current) == [], "programs written against a release must keep working"


def test_nothing_has_become_public_by_accident(lines):
    recorded, current = lines
    assert sorted(current - recorded) == [], "if it is meant to be, run `python -m tests.compatibility.surface`"
