"""Tables, plots and HTML pages that compare runs, computed from run directories alone."""
