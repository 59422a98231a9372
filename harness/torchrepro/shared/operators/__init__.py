"""What is known of each operator and each number format. No other code tests an operator's name."""
