"""Downloads from the Hugging Face Hub only what conversion reads, and resumes within a file.

The hub's client gives the HTTP session, the token and the place of its cache. It costs tens of
megabytes, which a converted model never needs, so `repository`, `tags` and `leftovers` do without
it, and the other modules are imported only to download.
"""
