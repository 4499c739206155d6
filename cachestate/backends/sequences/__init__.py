"""The backend for words of any number of tokens, and for language models that `transformers` runs itself."""
