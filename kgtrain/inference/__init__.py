"""A trained model, and what stands on its scorer: ranks, metrics, predictions and export."""
