"""Each module measures one thing that the tap cannot see, and passes it to the recorder."""
