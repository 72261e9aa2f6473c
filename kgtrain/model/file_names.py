"""Those that several modules know."""

# In a run folder.
MODEL_FOLDER, CHECKPOINTS = "model", "checkpoints"
SETTINGS, METRICS = "settings.toml", "metrics.jsonl"
CONFIG = "config.json"  # of a model, ours or DGL-KE's
# Of a graph.
ENTITY_NAMES, RELATION_NAMES = "entity_names.json", "relation_names.json"
WEIGHTS, PARTS = "weights.npy", "entity_parts.npy"
