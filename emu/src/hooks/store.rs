//! Works out what an x86-64 instruction would have stored.

use iced_x86::{Decoder, DecoderOptions, Instruction, MemorySize, Mnemonic, OpKind, Register};

/// In the order of their encoding.
#[derive(Default)]
pub struct Registers {
    pub general: [u64; 16],
    /// Of the YMM registers.
    pub low_halves: [[u8; 16]; 16],
    pub high_halves: [[u8; 16]; 16],
}

/// The length of the instruction at the start of `code`, and its bytes if it is a plain store.
pub fn decode(code: &[u8], registers: &Registers) -> (usize, Option<Vec<u8>>) {
    let instruction = Decoder::new(64, code, DecoderOptions::NONE).decode();
    (instruction.len(), stored(&instruction, registers))
}

fn stored(instruction: &Instruction, registers: &Registers) -> Option<Vec<u8>> {
    use Mnemonic::*;
    if instruction.op0_kind() != OpKind::Memory || instruction.has_op_mask() {
        return None;
    }
    let source = match instruction.op1_kind() {
        OpKind::Register => registers.bytes(instruction.op1_register())?,
        _ => instruction.try_immediate(1).ok()?.to_le_bytes().into(),
    };
    let width = MemorySize::size(instruction.memory_size());
    let lane = match instruction.mnemonic() {
        Movbe => return Some(source[..width].iter().rev().copied().collect()),
        Mov | Movnti | Movd | Movq | Movss | Movsd | Movlps | Movlpd | Movups | Movupd | Movaps
        | Movapd | Movdqu | Movdqa | Movntdq | Movntps | Movntpd | Vmovd | Vmovq | Vmovss
        | Vmovsd | Vmovlps | Vmovlpd | Vmovups | Vmovupd | Vmovaps | Vmovapd | Vmovdqu
        | Vmovdqa | Vmovntdq | Vmovntps | Vmovntpd => 0,
        Movhps | Movhpd | Vmovhps | Vmovhpd => 1,
        Pextrd | Pextrq | Extractps | Vpextrd | Vpextrq | Vextractps | Vextracti128
        | Vextractf128 => usize::from(instruction.immediate8()) % (source.len() / width),
        _ => return None,
    };
    source.chunks(width).nth(lane).map(Vec::from)
}

impl Registers {
    fn bytes(&self, register: Register) -> Option<Vec<u8>> {
        let number = register.full_register().number();
        if register.is_gpr() {
            let is_second_byte = (Register::AH..=Register::BH).contains(&register);
            Some(self.general[number].to_le_bytes()[usize::from(is_second_byte)..].into())
        } else if register.is_xmm() || register.is_ymm() {
            Some(
                [*self.low_halves.get(number)?, self.high_halves[number]].concat()
                    [..register.size()]
                    .into(),
            )
        } else {
            None
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Byte N of general register R is 16 R + N; the vector registers count up from 16 R too.
    fn run(code: &[u8]) -> Option<Vec<u8>> {
        fn counting<const N: usize>(from: usize) -> [u8; N] {
            std::array::from_fn(|index| (from + index) as u8)
        }
        let registers = Registers {
            general: std::array::from_fn(|number| u64::from_le_bytes(counting(16 * number))),
            low_halves: std::array::from_fn(|number| counting(16 * number)),
            high_halves: std::array::from_fn(|number| counting(16 * number + 16)),
        };
        let (length, bytes) = decode(&[code, &[0x90; 15]].concat(), &registers);
        assert_eq!(length, code.len());
        bytes
    }

    #[test]
    fn each_kind_of_store_gives_its_bytes() {
        let stores: [(&str, &[u8], Vec<u8>); 10] = [
            ("mov [rdi], ecx", &[0x89, 0x0f], (0x10..0x14).collect()),
            ("mov [rax+8], r9", &[0x4c, 0x89, 0x48, 8], (0x90..0x98).collect()),
            ("mov [rdi], ch", &[0x88, 0x2f], vec![0x11]),
            (
                "mov qword [rdi], -2",
                &[0x48, 0xc7, 7, 0xfe, 0xff, 0xff, 0xff],
                (-2_i64).to_le_bytes().into(),
            ),
            ("movnti [rdi], rdx", &[0x48, 0x0f, 0xc3, 0x17], (0x20..0x28).collect()),
            ("movbe [rdi], rdx", &[0x48, 0x0f, 0x38, 0xf1, 0x17], (0x20..0x28).rev().collect()),
            ("movq [rdi], xmm1", &[0x66, 0x0f, 0xd6, 0x0f], (0x10..0x18).collect()),
            ("movhps [rdi], xmm1", &[0x0f, 0x17, 0x0f], (0x18..0x20).collect()),
            (
                "pextrq [rdi], xmm2, 1",
                &[0x66, 0x48, 0x0f, 0x3a, 0x16, 0x17, 1],
                (0x28..0x30).collect(),
            ),
            ("vmovdqu [rdi], ymm3", &[0xc5, 0xfe, 0x7f, 0x1f], (0x30..0x50).collect()),
        ];
        for (text, code, bytes) in stores {
            assert_eq!(run(code), Some(bytes), "{text}");
        }
    }

    #[test]
    fn whatever_reads_the_page_is_not_a_store() {
        let (load, add, exchange, string) =
            ([0x8b, 0x0f], [0x01, 0x0f], [0x87, 0x0f], [0xf3, 0xa4]);
        for code in [load, add, exchange, string] {
            assert_eq!(run(&code), None, "{code:x?}");
        }
    }
}
