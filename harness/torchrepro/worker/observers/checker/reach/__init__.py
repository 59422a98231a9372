"""What a faulty call's wrong elements reach."""
