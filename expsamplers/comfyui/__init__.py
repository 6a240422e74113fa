"""ComfyUI nodes. A file in `custom_nodes` installs them with one line:

    from expsamplers.comfyui import NODE_CLASS_MAPPINGS

ComfyUI's own modules are imported only when a node is used, so this package can be imported anywhere.
"""

from expsamplers.comfyui.calibrating import ExpCalibrate
from expsamplers.comfyui.sampling import ExpForecast, ExpSampler

NODE_CLASS_MAPPINGS = {node.__name__: node for node in (ExpSampler, ExpForecast, ExpCalibrate)}
