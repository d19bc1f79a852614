"""Where the loop runs: in this process, or under Ray Train. The only package that imports Ray."""
