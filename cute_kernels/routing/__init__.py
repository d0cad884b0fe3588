"""From logits to rows sorted by expert."""
