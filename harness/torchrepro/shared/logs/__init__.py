"""What the processes of a watched program write down."""
