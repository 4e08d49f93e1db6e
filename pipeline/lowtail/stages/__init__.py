"""The pipeline: each stage loads what it needs, computes, and writes into the run folder."""
