"""What the running code can ask about itself: its rank, worker, epoch and random numbers."""
