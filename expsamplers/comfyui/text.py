"""The text that a node shows."""

import logging
import sys
import textwrap
import threading
import time
from collections.abc import Mapping
from typing import Any

_LINE = 27  # characters that fit across a new node; the browser would break longer lines within words
_POLL_SECONDS = 0.2
_latest: dict[Any, str] = {}


def show(node_id: Any, text: str) -> None:
    """On the node and in the log. A new node has room for two lines, so lead with the gist."""
    logging.getLogger("expsamplers").info(text)
    server = getattr(getattr(sys.modules.get("server"), "PromptServer", None), "instance", None)
    if not server or node_id is None:
        return
    _latest[node_id] = "\n".join(textwrap.fill(line, _LINE) for line in text.splitlines())
    server.send_progress_text(_latest[node_id], node_id)
    if running := getattr(getattr(server, "prompt_queue", None), "currently_running", None):
        threading.Thread(target=_show_again, args=(server, node_id, running, set(running)), daemon=True).start()


def _show_again(server: Any, node_id: Any, running: Mapping[int, Any], jobs: set[int]) -> None:
    """The browser clears a node's text when its job ends, and ComfyUI has no hook for that moment."""
    while any(job in running for job in jobs):
        time.sleep(_POLL_SECONDS)
    server.send_progress_text(_latest[node_id], node_id)
