"""The KV cache and recurrent state: who holds what, and what can be found again."""
