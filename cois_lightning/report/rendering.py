"""Render the Jinja templates of reports and summaries."""

from functools import cache
from typing import Any

import jinja2

from cois_lightning import __version__
from cois_lightning.report.figures.svg import render_svg


def render_template(package: str, template_name: str, **variables: Any) -> str:
    """Render a template, with HTML escaping and with errors for undefined variables.

    Args:
        package: The package whose `templates` directory is searched before that of the reports.
        template_name: The file name of the template.
        **variables: Its variables. `version` and the function `svg` are always defined.

    Returns:
        The rendered text.
    """
    template = _get_environment(package).get_template(template_name)
    return template.render(version=__version__, **variables)


@cache
def _get_environment(package: str) -> jinja2.Environment:
    """Return the environment that loads the templates of `package` and of the reports."""
    loaders = [jinja2.PackageLoader(package), jinja2.PackageLoader(__package__)]
    environment = jinja2.Environment(
        loader=jinja2.ChoiceLoader(loaders),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals["svg"] = render_svg
    return environment
