"""The sweep: a tiny random model of each of transformers' types, served and compared."""
