"""What the recorders of vLLM and SGLang share. docs/python.md says how to use them."""
