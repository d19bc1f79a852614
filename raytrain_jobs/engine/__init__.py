"""The one training loop and the Task contract. It knows no task and no Ray."""
