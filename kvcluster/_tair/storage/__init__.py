"""One shared-file storage: its files, and the manifest that lists them."""
