"""The parts of the Hugging Face transformers integration."""
