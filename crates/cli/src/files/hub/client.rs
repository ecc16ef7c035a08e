//! Asking the Hub for one file: redirects, the token, and trying again.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Error, Result, anyhow};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use ureq::http::{Method, Request, Response, Uri};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body};

use super::digest::Digest;
use super::environment::{endpoint, patience, token};
use crate::{interrupt, note};

pub(super) const ATTEMPTS: u32 = 4;
const FIRST_PAUSE: Duration = Duration::from_millis(250);
/// A server that asks for a longer wait is reported, not waited for.
const LONGEST_PAUSE: Duration = Duration::from_secs(60);
const MAX_REDIRECTS: usize = 8;
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');

pub(super) struct Client {
    agent: Agent,
    url: Uri,
    pub(super) patience: Duration,
}

pub(super) struct Answer {
    pub(super) commit: Option<String>,
    /// `None` if there is no such file.
    pub(super) content: Option<Content>,
}

pub(super) struct Content {
    pub(super) digest: Digest,
    /// The offset at which the body starts, and the size of the whole file if the server gives it.
    pub(super) start: u64,
    pub(super) size: Option<u64>,
    pub(super) body: Body,
}

/// What the responses to one request say, from the first to the one that redirects no further.
struct Reply {
    commit: Option<String>,
    digest: Option<Digest>,
    /// `None` if there is no such file.
    response: Option<Response<Body>>,
}

enum Failure {
    /// With the pause that the server asks for.
    Passing(Error, Option<Duration>),
    Lasting(Error),
}

impl Client {
    pub(super) fn new(id: &str, revision: &str, file: &str) -> Result<Self> {
        let escaped = |text| utf8_percent_encode(text, ESCAPED).to_string();
        let file = Vec::from_iter(file.split('/').map(escaped)).join("/");
        let url = format!("{}/{id}/resolve/{}/{file}", endpoint(), escaped(revision));
        let patience = patience()?;
        #[allow(deprecated, reason = "it lacks post-quantum ciphers, but builds in seconds")]
        let crypto = Arc::new(rustls::crypto::ring::default_provider());
        let tls = TlsConfig::builder()
            .root_certs(RootCerts::PlatformVerifier)
            .unversioned_rustls_crypto_provider(crypto);
        let config = Agent::config_builder()
            .tls_config(tls.build())
            .user_agent(concat!("tilewise/", env!("CARGO_PKG_VERSION")))
            .http_status_as_error(false)
            .max_redirects(0)
            .timeout_connect(Some(patience))
            .timeout_recv_response(Some(patience));
        let url = url.parse().with_context(|| format!("{url} is not an address"))?;
        Ok(Self { agent: config.build().into(), url, patience })
    }

    /// Asks for the file from `offset` on. The server may send all of it instead.
    pub(super) fn get(&self, offset: u64) -> Result<Answer> {
        let Reply { mut commit, mut digest, response } = self.ask(&Method::GET, offset)?;
        let Some(response) = response else { return Ok(Answer { commit, content: None }) };
        // Python's client learns these from a HEAD, so some mirrors give them nowhere else.
        if commit.is_none() || digest.is_none() {
            let described = self.ask(&Method::HEAD, 0)?;
            commit = commit.or(described.commit);
            digest = described.digest.or(digest);
        }
        let digest = digest.context("the server gives no hash to check the file against")?;
        Ok(Answer { commit, content: Some(Content::new(digest, response)?) })
    }

    fn ask(&self, method: &Method, offset: u64) -> Result<Reply> {
        let mut attempt = 0;
        loop {
            attempt += 1;
            match self.try_once(method, offset) {
                Ok(reply) => return Ok(reply),
                Err(Failure::Passing(_, pause))
                    if attempt < ATTEMPTS && pause <= Some(LONGEST_PAUSE) =>
                {
                    if let Some(seconds @ 2..) = pause.map(|pause| pause.as_secs()) {
                        note(format_args!("waiting {seconds} seconds, as the server asks"));
                    }
                    let pause = pause.unwrap_or(FIRST_PAUSE * (1 << (attempt - 1)));
                    for _ in 0..pause.as_millis() / FIRST_PAUSE.as_millis() {
                        interrupt::check()?;
                        std::thread::sleep(FIRST_PAUSE);
                    }
                }
                Err(Failure::Passing(error, _) | Failure::Lasting(error)) => return Err(error),
            }
        }
    }

    fn try_once(&self, method: &Method, offset: u64) -> Result<Reply, Failure> {
        let mut url = self.url.clone();
        // The Hub describes a large file as it redirects to the store that holds it.
        let mut commit = None;
        let mut tag = None;
        for _ in 0..MAX_REDIRECTS {
            let response = self
                .request(method, &url, offset)
                .map_err(|error| Failure::Passing(error.into(), None))?;
            let header = |name| header(&response, name);
            commit = commit.or(header("x-repo-commit"));
            tag = tag.or(header("x-linked-etag"));
            let status = response.status();
            let refusal = || anyhow!("the server says {status}");
            match (status.as_u16(), header("location"), header("x-error-code")) {
                (200 | 206, ..) => {
                    let digest = tag.or(header("etag")).as_deref().and_then(Digest::parse);
                    return Ok(Reply { commit, digest, response: Some(response) });
                }
                (301..=308, Some(location), _) => {
                    url = follow(&url, &location).map_err(Failure::Lasting)?
                }
                (404, _, code)
                    if tag.is_none()
                        && code.as_deref().is_none_or(|code| code == "EntryNotFound") =>
                {
                    return Ok(Reply { commit, digest: None, response: None });
                }
                (408 | 429 | 500..=599, ..) => {
                    let limit = header("ratelimit").as_deref().and_then(seconds_until_reset);
                    let retry = header("retry-after").and_then(|seconds| seconds.parse().ok());
                    let pause = limit.filter(|_| status == 429).or(retry);
                    let error = match pause {
                        Some(seconds) => anyhow!("{}: try again in {seconds} seconds", refusal()),
                        None => refusal(),
                    };
                    return Err(Failure::Passing(error, pause.map(Duration::from_secs)));
                }
                (401 | 403, ..) => {
                    let hint = "the model is missing or gated, and a gated one needs HF_TOKEN";
                    return Err(Failure::Lasting(refusal().context(hint)));
                }
                (.., Some(code)) => return Err(Failure::Lasting(refusal().context(code))),
                _ => return Err(Failure::Lasting(refusal())),
            }
        }
        Err(Failure::Lasting(anyhow!("the server redirects more than {MAX_REDIRECTS} times")))
    }

    fn request(
        &self,
        method: &Method,
        url: &Uri,
        offset: u64,
    ) -> Result<Response<Body>, ureq::Error> {
        let mut request =
            Request::builder().method(method).uri(url).header("accept-encoding", "identity");
        let is_the_hub =
            url.scheme() == self.url.scheme() && url.authority() == self.url.authority();
        if let Some(token) = token().filter(|_| is_the_hub) {
            request = request.header("authorization", format!("Bearer {token}"));
        }
        if offset > 0 {
            request = request.header("range", format!("bytes={offset}-"));
        }
        self.agent.run(request.body(())?)
    }
}

impl Content {
    fn new(digest: Digest, response: Response<Body>) -> Result<Self> {
        let mut start = 0;
        if response.status() == 206 {
            let range = header(&response, "content-range").unwrap_or_default();
            let first =
                range.strip_prefix("bytes ").and_then(|rest| rest.split('-').next()?.parse().ok());
            start = first.with_context(|| format!("the server sends the range {range:?}"))?;
        }
        let body = response.into_body();
        let size = body.content_length().and_then(|len| len.checked_add(start));
        Ok(Self { digest, start, size, body })
    }
}

fn header(response: &Response<Body>, name: &str) -> Option<String> {
    Some(response.headers().get(name)?.to_str().ok()?.to_owned())
}

/// From a `RateLimit` header such as `"resolvers";r=0;t=55`, if a quota has no requests remaining.
/// The server has rounded the time, so this adds a second.
fn seconds_until_reset(header: &str) -> Option<u64> {
    let until_reset = |quota: &str| {
        let quota = quota.replace(' ', "");
        let number =
            |name| quota.split(';').find_map(|it| it.strip_prefix(name)?.parse::<u32>().ok());
        number("t=").filter(|_| number("r=") == Some(0)).map(|seconds| u64::from(seconds) + 1)
    };
    header.split(',').filter_map(until_reset).max()
}

/// The Hub's own redirects give only a path.
fn follow(from: &Uri, location: &str) -> Result<Uri> {
    let mut parts = from.clone().into_parts();
    let unusable = || format!("the server redirects to {location:?}");
    if location.starts_with('/') {
        parts.path_and_query = Some(location.parse().with_context(unusable)?);
        return Ok(Uri::from_parts(parts)?);
    }
    location.parse().with_context(unusable)
}
