"""A tokenizer and a chat template as tables, and in `c/` the code that reads them."""
