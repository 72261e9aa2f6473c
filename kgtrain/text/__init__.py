"""Texts, and the Hugging Face encoders that read them. Only this folder imports transformers."""
