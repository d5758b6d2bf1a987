//! Who may ask, and what every answer tells the browser.

use std::io;

use axum::extract::{Request, State};
use axum::http::{HeaderValue, Method, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};

const MAX_TARGET_LEN: usize = 4096;

const HEADERS: [(&str, &str); 5] = [
    (
        "content-security-policy",
        "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src 'self'; \
         base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'",
    ),
    // The token is in the address.
    ("referrer-policy", "no-referrer"),
    ("cache-control", "no-store"),
    ("x-content-type-options", "nosniff"),
    ("cross-origin-resource-policy", "same-origin"),
];

/// The first part of every path. A cookie would go to every other port of this host too.
#[derive(Clone)]
pub struct Token(String);

impl Token {
    pub fn new() -> io::Result<Self> {
        let mut bytes = [0; 16];
        getrandom::fill(&mut bytes).map_err(|error| io::Error::other(error.to_string()))?;
        Ok(Self(format!("{:032x}", u128::from_le_bytes(bytes))))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// It takes as long wherever they differ.
    fn is(&self, text: &str) -> bool {
        let difference = self
            .0
            .bytes()
            .zip(text.bytes())
            .fold(0, |bits, (a, b)| std::hint::black_box(bits | (a ^ b)));
        text.len() == self.0.len() && difference == 0
    }
}

/// Any port will do, as a tunnel may have another. Any other name may be a page's own, pointed here.
fn is_loopback(host: &str) -> bool {
    let name =
        host.rsplit_once(':').filter(|it| it.1.parse::<u16>().is_ok()).map_or(host, |it| it.0);
    ["127.0.0.1", "localhost", "[::1]"].iter().any(|it| it.eq_ignore_ascii_case(name))
}

fn refusal(token: &Token, request: &Request) -> Option<(StatusCode, &'static str)> {
    let all =
        |name| request.headers().get_all(name).iter().map(|it| it.to_str().unwrap_or_default());
    let (hosts, uri) = (Vec::from_iter(all(header::HOST)), request.uri());
    let host = match hosts[..] {
        [host] if is_loopback(host) && uri.authority().is_none() => host,
        _ => return Some((StatusCode::FORBIDDEN, "Only 127.0.0.1 and localhost are served.\n")),
    };
    let has_body = all(header::CONTENT_LENGTH).any(|it| it != "0")
        || all(header::TRANSFER_ENCODING).next().is_some();
    let checks = [
        (
            all(header::ORIGIN).all(|it| it.strip_prefix("http://") == Some(host)),
            StatusCode::FORBIDDEN,
            "Other pages may not ask.\n",
        ),
        (
            token.is(uri.path().split('/').nth(1).unwrap_or_default()),
            StatusCode::FORBIDDEN,
            "Open the whole address that `memgauge view` printed.\n",
        ),
        (
            [Method::GET, Method::HEAD].contains(request.method()),
            StatusCode::METHOD_NOT_ALLOWED,
            "Nothing here can be changed.\n",
        ),
        (!has_body, StatusCode::PAYLOAD_TOO_LARGE, "A request has no body.\n"),
        (
            uri.path_and_query().is_some_and(|it| it.as_str().len() <= MAX_TARGET_LEN),
            StatusCode::URI_TOO_LONG,
            "The address is too long.\n",
        ),
    ];
    checks.into_iter().find(|it| !it.0).map(|it| (it.1, it.2))
}

pub async fn check(State(token): State<Token>, request: Request, next: Next) -> Response {
    let mut response = match refusal(&token, &request) {
        Some(refusal) => refusal.into_response(),
        None => next.run(request).await,
    };
    for (name, value) in HEADERS {
        response.headers_mut().insert(name, HeaderValue::from_static(value));
    }
    response
}
