"""What the learner and the engines both need to know about a Hugging Face model."""
