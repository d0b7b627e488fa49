"""Token ids in; token ids, log-probs and weight versions out."""
