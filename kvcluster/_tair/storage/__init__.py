"""One shared-file storage: its files, and the directory that lists them."""
