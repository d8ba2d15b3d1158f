"""What the recorders of vLLM and SGLang share. docs/vllm-sglang.md says how to use them."""
