from mitjax.training.clusters import Connection as Connection
from mitjax.training.clusters import joined as joined
