"""Times each op across sizes and options, to find the calls that are much slower than their neighbours."""
