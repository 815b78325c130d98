"""The matplotlib back end, by which `pyplot.show()` makes results."""

from matplotlib.backends.backend_agg import FigureCanvasAgg as FigureCanvas  # noqa: F401

from .cells import show_figures as show  # noqa: F401
