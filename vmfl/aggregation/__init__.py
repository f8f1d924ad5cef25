"""What the server makes of the updates: aggregators, which `protocol.py` defines, and server rules."""

from vmfl.aggregation.centered_clipping import CenteredClipping
from vmfl.aggregation.geometric_median import GeometricMedian
from vmfl.aggregation.krum import Krum, MultiKrum
from vmfl.aggregation.median import Median, TrimmedMean
from vmfl.aggregation.protocol import Mean
from vmfl.utils.choices import named

AGGREGATORS = named(Mean, Median, TrimmedMean, Krum, MultiKrum, GeometricMedian, CenteredClipping)
