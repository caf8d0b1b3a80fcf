"""Text as token ids: tokenizers, vocabularies and word vectors."""
