"""What every suite shares: runs, their executors and records, and the tables made from them."""
