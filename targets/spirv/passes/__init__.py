"""The passes that turn loops bound to threads into the code of one invocation."""
