"""Link-prediction metrics: which triples are ranked, against which candidates."""
