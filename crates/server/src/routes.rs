//! Routes requests to files and queries. The routes under `_/` are private to the viewer, and may change.

use std::sync::{Arc, OnceLock};

use axum::Router;
use axum::extract::{Path, Query, State};
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Redirect, Response};
use axum::routing::get;

use crate::assets::Assets;
use crate::guard::{self, Token};
use crate::queries::{self, Arguments};
use crate::state;

pub fn router(state: Arc<OnceLock<state::State>>, token: Token) -> Router {
    let home = format!("/{}/", token.as_str());
    Router::new()
        .route("/{token}", get(async move || Redirect::temporary(&home)))
        .route("/{token}/", get(async || file("index.html")))
        .route("/{token}/{name}", get(async |Path((_, name)): Path<(String, String)>| file(&name)))
        .route("/{token}/_/{name}", get(query))
        .fallback(async || StatusCode::NOT_FOUND)
        .layer(axum::middleware::from_fn_with_state(token, guard::check))
        .with_state(state)
}

fn file(name: &str) -> Response {
    let Some(file) = Assets::get(name) else { return StatusCode::NOT_FOUND.into_response() };
    let content_type = format!("{}; charset=utf-8", file.metadata.mimetype());
    ([(header::CONTENT_TYPE, content_type)], file.data).into_response()
}

async fn query(
    State(state): State<Arc<OnceLock<state::State>>>,
    Path((_, name)): Path<(String, String)>,
    Query(arguments): Query<Arguments>,
) -> Response {
    match tokio::task::spawn_blocking(move || queries::answer(state.wait(), &name, &arguments))
        .await
    {
        Ok(Ok(json)) => ([(header::CONTENT_TYPE, "application/json")], json).into_response(),
        Ok(Err(problem)) => (StatusCode::NOT_FOUND, problem).into_response(),
        Err(_) => {
            (StatusCode::INTERNAL_SERVER_ERROR, "this query failed because of a bug in memgauge")
                .into_response()
        }
    }
}
