"""Times a language model through `ostinato.genai`, beside its peers, after checking their logits."""
