"""The plugins inside real vLLM and SGLang servers."""
