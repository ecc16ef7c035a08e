//! Running a program in a pseudo-terminal, and typing at it.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{FromRawFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};
use std::ptr::null_mut;
use std::sync::mpsc::{self, Receiver};
use std::thread;
use std::time::Duration;

/// A program whose input, output and controlling terminal are ours. It is killed when dropped.
#[derive(Debug)]
pub struct Terminal {
    child: Child,
    keyboard: File,
    screen: Receiver<Vec<u8>>,
    unread: String,
}

impl Terminal {
    /// Starts `command`.
    pub fn run(mut command: Command) -> Self {
        let [mut master, mut slave] = [0; 2];
        // SAFETY: `openpty` fills both descriptors if it succeeds, and nothing else owns them. The
        // child calls only async-signal-safe functions before it executes.
        let (keyboard, slave) = unsafe {
            assert_eq!(
                libc::openpty(&mut master, &mut slave, null_mut(), null_mut(), null_mut()),
                0
            );
            command.pre_exec(|| {
                libc::signal(libc::SIGINT, libc::SIG_DFL);
                let is_set = libc::setsid() >= 0 && libc::ioctl(0, libc::TIOCSCTTY as _, 0) == 0;
                if is_set { Ok(()) } else { Err(io::Error::last_os_error()) }
            });
            (File::from_raw_fd(master), OwnedFd::from_raw_fd(slave))
        };
        let [input, output] = [(); 2].map(|()| slave.try_clone().expect("a descriptor"));
        command.env("TERM", "xterm").stdin(input).stdout(output).stderr(slave);
        let child = command.spawn().expect("the program starts");

        let (sender, screen) = mpsc::channel();
        let mut reader = keyboard.try_clone().expect("a descriptor");
        thread::spawn(move || {
            let mut bytes = [0; 4096];
            while let Ok(len @ 1..) = reader.read(&mut bytes) {
                let _ = sender.send(bytes[..len].to_vec());
            }
        });
        Self { child, keyboard, screen, unread: String::new() }
    }

    /// Sends keys, control characters and escape sequences.
    pub fn press(&mut self, keys: &str) {
        self.keyboard.write_all(keys.as_bytes()).expect("the program reads");
    }

    /// Waits for `text` to be shown, and returns what came before it.
    #[track_caller]
    pub fn expect(&mut self, text: &str) -> String {
        loop {
            if let Some((before, after)) = self.unread.split_once(text) {
                let before = before.to_owned();
                self.unread = after.to_owned();
                return before;
            }
            match self.screen.recv_timeout(Duration::from_secs(60)) {
                Ok(bytes) => self.unread += &String::from_utf8_lossy(&bytes),
                Err(_) => panic!("{text:?} never came after {:?}", self.unread),
            }
        }
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
