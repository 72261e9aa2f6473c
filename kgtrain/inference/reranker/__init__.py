"""The reranker, which orders a query's shortlist by embeddings and rules together."""
