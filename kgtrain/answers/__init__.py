"""What a trained model is asked for: missing links and their grounds, like things, and vectors."""
