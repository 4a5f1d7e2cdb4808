"""One module for each use case: typed options, and a handler that loads, computes and stores."""
