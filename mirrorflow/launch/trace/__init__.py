"""`mirrorflow run --trace`: where each worker's time went."""
