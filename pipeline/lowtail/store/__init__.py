"""What a run keeps on disk: its folder, the record of each stage, and the dataset."""
