"""What the plug-ins for vLLM and SGLang have in common."""
