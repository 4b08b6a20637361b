"""Downloads from the Hugging Face Hub only what conversion reads, and resumes within a file.

The hub's client gives the HTTP session, the token and the place of its cache. It costs tens of
megabytes, which a converted model never needs, so only `remote`, `snapshot`, `download` and
`origin` import it, and they are imported only to download.
"""
