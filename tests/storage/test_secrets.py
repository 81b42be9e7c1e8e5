import pytest

from keras_file_editor.base.url import shown


@pytest.mark.parametrize(
    "url",
    [
        "https://user:SECRET@example.org/m.keras",
        "https://SECRET@example.org/m.keras",
        "https://user:SE@SECRET@example.org/m.keras",
        "https://example.org/m.keras?token=SECRET",
        "https://example.org/m.keras#SECRET",
        "zip://m.keras::https://user:SECRET@example.org/all.zip",
    ],
)
def test_a_url_is_shown_without_its_secret(url):
    assert "SECRET" not in shown(url) and "example.org" in shown(url)
