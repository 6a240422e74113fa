"""ComfyUI nodes. A file in `custom_nodes` installs them with one line:

    from expsamplers.comfyui import NODE_CLASS_MAPPINGS

ComfyUI's own modules are imported only when a node is used, so this package can be imported anywhere.
"""

from expsamplers.comfyui.calibrating import ExpCalibrate
from expsamplers.comfyui.fitting import ExpCalibrateForecast
from expsamplers.comfyui.forecasting import ExpForecast, ExpForecastModel
from expsamplers.comfyui.sampling import ExpSampler

NODE_CLASS_MAPPINGS = {
    node.__name__: node for node in (ExpForecastModel, ExpForecast, ExpCalibrateForecast, ExpSampler, ExpCalibrate)
}
