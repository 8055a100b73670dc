"""What a model stores for a prefix, from its Hugging Face `config.json`."""
