"""The web page and the API reference. Neither requires the API key, and neither may load from another origin."""

import mimetypes
from importlib import resources

import jinja2
from fastapi import APIRouter, HTTPException, Request, Response

_STATIC_FILES = {file.name: file.read_bytes() for file in (resources.files(__package__) / "static").iterdir()}
_REFERENCE_TEMPLATE = jinja2.Template(_STATIC_FILES.pop("docs.html").decode(), autoescape=True)
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src blob: data:; base-uri 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}

router = APIRouter(include_in_schema=False)


@router.get("/")
async def get_index_page() -> Response:
    return await get_static_file("index.html")


@router.get("/docs")
async def get_api_reference(request: Request) -> Response:
    return Response(_REFERENCE_TEMPLATE.render(api=request.app.openapi()), headers=_HEADERS, media_type="text/html")


@router.get("/static/{name}")
async def get_static_file(name: str) -> Response:
    if name not in _STATIC_FILES:
        raise HTTPException(404)
    return Response(_STATIC_FILES[name], headers=_HEADERS, media_type=mimetypes.guess_type(name)[0])
