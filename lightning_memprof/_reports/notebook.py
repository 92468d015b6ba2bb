"""Shows a page in a notebook."""

import html

# The frame has no origin, so the page can reach neither the notebook nor its server.
_FRAME = (
    '<iframe title="lightning-memprof report" sandbox="allow-scripts" srcdoc="{}" '
    'style="width: 100%; height: 720px; border: 1px solid #8884; resize: vertical"></iframe>'
)


def framed(page: str) -> str:
    return _FRAME.format(html.escape(page))
